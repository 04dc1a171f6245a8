"""Host only: the options, their precedence, and special-token resolution."""
