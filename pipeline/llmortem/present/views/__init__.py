"""What a person is told: a summary, an incident, a request. `render` decides how it looks."""
