/* A name that DTrace does not have can be a script's own variable. */
BEGIN
/strerror[2] == NULL/
{
	strerror[2] = "mine";
	printf("%s, %s\n", strerror[2], strerror(2));
	exit(0);
}
