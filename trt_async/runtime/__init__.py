"""The public classes, and the dispatcher that joins the scheduler to the lanes."""
