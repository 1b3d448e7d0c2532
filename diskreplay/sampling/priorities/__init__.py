"""Drawing by priority: the sum tree, and the files in which priorities are saved."""
