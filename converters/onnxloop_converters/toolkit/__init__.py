"""What converters share: all that is not particular to one framework. Import the modules that you need."""
