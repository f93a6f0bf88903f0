/* One name in three scopes is three variables; this-> lasts through the clauses of a firing. */
BEGIN
{
	v = 1;
	self->v = "two";
	this->v = 3L << 40;
}

BEGIN
/self->later == 0/
{
	self->later = 1;
	printf("%d %s %d\n", v, self->v, this->v >> 40);
	exit(0);
}
