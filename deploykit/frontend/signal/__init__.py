"""The integer steps of TFLite Micro's audio front end, as operators of our own."""
