"""From arrays, tables, folders and data sets to inputs and their labels."""
