"""Command-line tools for writing, previewing and testing the chapters."""
