"""Development tools for Fedloom. They are not part of the installed package."""
