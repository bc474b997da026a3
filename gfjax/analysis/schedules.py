from gfjax.analysis.roles import has_role, precision_of, roles_in  # noqa: F401
