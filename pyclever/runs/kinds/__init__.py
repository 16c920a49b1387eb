"""The kinds of run. Each says how a block is measured, which columns it has, and how it is summarised."""
