"""One virtual host, on which the planner and the fault simulator run real workers' cores."""
