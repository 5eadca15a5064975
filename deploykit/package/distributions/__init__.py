"""A model's library in the forms that boards install: a wheel, a .deb, an .ipk and recipes."""
