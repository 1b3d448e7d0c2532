"""A reader for each format. It finds columns and episodes, and hands them to the `Assembler`."""
