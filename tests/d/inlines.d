/* An inline is evaluated at each use, and its arguments once. */
int n;
inline int LIMIT = 2 * 5;
inline int next = ++n;
inline long square[long x] = x * x;
inline string sign[int x] = x < 0 ? "negative" : x == 0 ? "zero" : "positive";
inline int share[int whole] = whole == 0 ? 0 : 100 / whole;
inline string FORMAT = "%d %d\n";

BEGIN
{
	printf(FORMAT, next, next);
	printf(FORMAT, square[next], square[square[LIMIT]]);
	printf("%s %s %d %d\n", sign[-n], sign[n - 3], share[0], share[4]);
	exit(0);
}
