"""Tables, and the values for sentences, worked out from the records: a function a section."""
