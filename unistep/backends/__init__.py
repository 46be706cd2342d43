"""One folder a framework, and the registry that finds them. Nothing else in unistep imports a framework."""

__all__: list[str] = []
