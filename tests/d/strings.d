/* Strings are values: they are copied, compared by content, and can be written into. */
BEGIN
{
	a = "trace" "point";
	b = a;
	b[5] = '\0';
	printf("%s %s %c\n", a, b, a[5]);
	printf("%d %d %d\n", b == "trace", b < a, strstr(a, "x") == NULL);
	b = NULL;
	printf("%d\n", b == NULL);
	this->buffer = (char *)alloca(8);
	bcopy(a, this->buffer, 3);
	printf("%s %d [%S]\n", stringof(this->buffer), this->buffer == "tra", "\x41\102\t");
	exit(0);
}
