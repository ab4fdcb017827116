"""Adapters that serving engines load by name. Each imports its engine; this package does not."""
