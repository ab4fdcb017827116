"""The manual's commands that test_docs.py does not run, by how they start. Bash parses them all."""

# Pages whose commands have a test of their own.
PAGES_RUN_BY = {
    "docs/deploy.md": "scripts/check-deploy",
    "docs/install.md": "scripts/test-install",
}

# Commands that build, and what runs them.
RUN_BY = {
    "scripts/demo": ".ci/run",
    "scripts/test": ".ci/run",
    "pip install .": "scripts/test-install",
}

# Their own parsers read their flags.
PARSED = {
    "kvtier-bench": "measures for minutes, mostly on a GPU",
    "python benchmarks/engines/": "needs a GPU; scripts/test-engines runs each briefly without one",
}

NOT_RUN = {
    "./run-tests": "is in the bundle for a GPU machine",
    "bin/kvtier-": "is in the bundle for a GPU machine",
}
