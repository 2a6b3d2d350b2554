"""Other libraries, joined to onward through its public API alone. Each is imported only when it is used."""
