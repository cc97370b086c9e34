"""What a person is told: a verdict, an incident, a request. `render` decides how it looks."""
