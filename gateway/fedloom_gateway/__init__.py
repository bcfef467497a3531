"""The gateway: an organisation's REST API and dashboard for its admins and viewers."""
