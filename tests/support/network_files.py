"""One small network in each format."""

SAMPLES = {
    ".bif": """network n { property "x"; } /* one
    comment */
variable a { type discrete [ 2 ] { x, y }; }
variable b { type discrete [ 2 ] { t, f }; } // another
probability ( a ) { table 0.4, 0.6; }
probability ( b | a ) {
  (y) 0.3, 0.7;
  (x) 0.1, 0.9;
}""",
    ".net": """net { label = "x"; } % a comment
node a { states = ("x" "y"); }
node b { states = ("t" "f"); }
potential (a) { data = (0.4 0.6); }
potential (b | a) {
  data = ((0.1 0.9)
          (0.3 0.7));
}""",
    ".xml": """<?xml version="1.0"?>
<BIF VERSION="0.3"><NETWORK>
<VARIABLE TYPE="nature"><NAME>a</NAME><OUTCOME>x</OUTCOME><OUTCOME>y</OUTCOME></VARIABLE>
<VARIABLE><NAME>b</NAME><OUTCOME>t</OUTCOME><OUTCOME>f</OUTCOME></VARIABLE>
<DEFINITION><FOR>a</FOR><TABLE>0.4 0.6</TABLE></DEFINITION>
<DEFINITION><FOR>b</FOR><GIVEN>a</GIVEN><TABLE>0.1 0.9
0.3 0.7</TABLE></DEFINITION>
</NETWORK></BIF>""",
    ".xdsl": """<smile version="1.0"><nodes>
<cpt id="a"><state id="x"/><state id="y"/><probabilities>0.4 0.6</probabilities></cpt>
<deterministic id="c"><state id="u"/><parents>a</parents>
<resultingstates>u u</resultingstates></deterministic>
<cpt id="b"><state id="t"/><state id="f"/><parents>a</parents>
<probabilities>0.1 0.9
0.3 0.7</probabilities></cpt>
</nodes></smile>""",
    ".uai": "BAYES\n2\n2 2 2\n1 0\n2 0 1\n2 0.4 0.6 4 0.1 0.9\n0.3 0.7",
}


MARKOV = SAMPLES[".uai"].replace("BAYES", "MARKOV")
NOISY_MAX = """<smile version="1.0" id="n"><nodes>
<cpt id="a"><state id="p"/><state id="q"/><state id="r"/>
<probabilities>.2 .3 .5</probabilities></cpt>
<noisymax id="y"><state id="on"/><state id="off"/><parents>a</parents>
<strengths>2 0 1</strengths>
<parameters>0.9 0.1 0.4 0.6 0 1 0.1 0.9</parameters></noisymax></nodes></smile>"""
