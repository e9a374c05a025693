"""The browser runtime's static files, as a package so that the wheel includes them."""
