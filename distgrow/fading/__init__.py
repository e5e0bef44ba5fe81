"""PreferGrow's maths, in plain torch: schedules, fading, score entropy and growing."""
