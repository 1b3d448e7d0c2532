"""How a table's rows are laid out, in a file or in memory."""
