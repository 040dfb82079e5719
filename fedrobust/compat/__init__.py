"""All uses of other libraries' private names. README.md beside this says why each is needed."""
