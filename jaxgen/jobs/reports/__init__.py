"""The text that `jaxgen plan` and `jaxgen status` print."""
