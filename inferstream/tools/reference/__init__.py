"""What the manual derives from the types: the tables of configuration keys, and the JSON Schemas."""
