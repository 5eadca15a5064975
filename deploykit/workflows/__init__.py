"""The verbs. Each is written once, against a session."""
