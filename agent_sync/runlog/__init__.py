"""A run's log outside its process: the JSON of its events, and how it ends if that process does not end it."""
