/* Tuples as keys; an element that is missing or set to zero reads as zero; a first small key does not cut later ones. */
struct point { int x, y; } corner, at[string];

BEGIN
{
	seen["a", 1] = 10;
	seen["a", 1L << 32 | 1] = 20;
	seen["b", 1]++;
	printf("%d %d %d %d\n", seen["a", 1], seen["a", 1L << 32 | 1], seen["b", 1], seen["c", 1]);
	seen["a", 1] = 0;
	printf("%d\n", seen["a", 1]);

	at["home"].y = 7;
	corner = at["home"];
	self->name[corner] = "by value";
	printf("%d %d %s\n", corner.y, at["away"].y, self->name[at["home"]]);
	at["home"] = 0;
	printf("%d\n", at["home"].y);
	exit(0);
}
