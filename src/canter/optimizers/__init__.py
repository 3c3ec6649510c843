"""Update rules, their state and their schedules."""
