"""The process that the user started: it asks for generations, and keeps the record."""
