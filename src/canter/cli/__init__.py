"""The `canter` command, one module a subcommand."""
