"""Starting, watching and ending worker processes. This runs in the front end."""
