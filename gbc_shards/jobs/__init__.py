"""How work is run and resumed: one Task, its executors, and one Journal of what is finished."""
