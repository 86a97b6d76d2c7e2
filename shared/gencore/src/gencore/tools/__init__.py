"""The `gencore` command."""
