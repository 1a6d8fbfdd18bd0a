"""Ensembles: models whose steps are requests to other models, which are their members.

``fit`` checks the steps against the members, ``plan`` works out what a kind of request needs, and
``run`` does that for one request. ``ensemble`` has the servable.
"""
