"""From a user's arguments to a backend: layouts, masks, the selection and the fast path."""
