"""General helpers that do not depend on games or models."""
