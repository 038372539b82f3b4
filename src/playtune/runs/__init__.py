"""A run from start to finish, and what it shows and stores."""
