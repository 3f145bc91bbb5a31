"""The program that `meshwright demo` explains."""
