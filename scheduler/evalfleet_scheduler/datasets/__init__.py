"""Reads data files into tables, and builds test items and example pools from them."""
