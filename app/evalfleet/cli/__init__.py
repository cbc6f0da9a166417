"""The command-line interface: argument parsing, commands and terminal output."""
