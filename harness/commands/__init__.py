"""One module per subcommand. Each has `add_arguments(parser)` and `main(arguments)`, which returns the exit status."""
