/* An else belongs to the nearest if, and a branch may record or aggregate. */
BEGIN
{
	n = 2;
	if (n == 1) {
		printf("one\n");
	} else if (n == 2) {
		printf("two\n");
		@taken["two"] = count();
	} else
		printf("many\n");

	if (n)
		if (n > 5)
			printf("large\n");
		else
			printf("small\n");
	printa("%s %@d\n", @taken);
	exit(0)
}
