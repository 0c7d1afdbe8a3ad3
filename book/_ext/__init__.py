"""The Sphinx extension that builds the book, and the generator of the reader's edition."""
