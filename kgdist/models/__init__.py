"""The model protocol, exports, and a folder for each family."""
