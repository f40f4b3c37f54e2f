"""Settings, host.json and the other files that configure an app."""
