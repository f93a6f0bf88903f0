/* &&, || and ?: evaluate only what they must, and the comma goes left to right. */
BEGIN
{
	n = 0;
	0 && n++;
	n && n++;
	!n || n++;
	printf("%d\n", n);
	picked = n ? n++ : (n += 10, n * 2);
	printf("%d %d\n", picked, n);
	a = b = n--;
	printf("%d %d %d\n", a, b, --n);
	exit(0);
}
