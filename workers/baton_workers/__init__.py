"""Workers: models, the engine that schedules them, and the back ends that run them."""
