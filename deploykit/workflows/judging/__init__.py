"""The rule by which outputs agree, and whose fault it is if they do not."""
