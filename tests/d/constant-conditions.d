/* A constant condition chooses a branch while the script is compiled, and the other branch need not be valid. */
inline int LOUD = 1;
uint small;
ushort smaller;
ulong large;

BEGIN
{
	LOUD ? printf("on\n") : 1;
	!LOUD ? printf("off\n") : 1;
	LOUD == 2 ? @n[1, 2] = sum(unknown) : LOUD ? printf("nested\n") : 1;
	LOUD ? @n["n"] = count() : 1;
	printf("%s %d\n", LOUD ? "text" : 1, sizeof (LOUD ? 1 : 2L));
	printf("%d %d %d\n", sizeof (small), sizeof (smaller), sizeof (large));
	printa("%s %@d\n", @n);
	exit(0);
}
