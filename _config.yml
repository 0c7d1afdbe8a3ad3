title: Actor-Critic, Proved and Run
author: The acbook developers
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [".*", "docs", "notebooks", "tests", "tools", "benchmarks"]

# book/_ext executes the chapters in parallel and passes their outputs to Sphinx.
# Outputs stored in a notebook are never used.
execute:
  execute_notebooks: "off"

parse:
  myst_enable_extensions: [amsmath, colon_fence, deflist, dollarmath]

bibtex_bibfiles: [book/references.bib]

latex:
  latex_engine: xelatex
  latex_documents:
    targetname: acbook.tex

sphinx:
  recursive_update: true
  extra_extensions:
    - sphinx.ext.autodoc
    - sphinx_proof
    - sphinx_exercise
    - sphinx-mathjax-offline
  local_extensions:
    book._ext.extension: .
  config:
    language: en
    autodoc_member_order: bysource
    autodoc_typehints: none
    bibtex_default_style: plain
    bibtex_reference_style: author_year_round
    html_context: {default_mode: auto}
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_js_files: [[experiments.js, {defer: defer}], [page.js, {defer: defer}]]
    html_show_copyright: false
    html_copy_source: false  # readers get the reader's edition of each notebook
    html_theme_options:
      navbar_persistent: []  # otherwise two search bars and an unresponsive mobile menu
      back_to_top_button: false  # it covers the sticky controls of an experiment
      use_download_button: false
      use_fullscreen_button: false
    exercise_style: solution_follow_exercise  # a link in a solution's bar would intercept clicks on its toggle
    myst_heading_anchors: 3  # any section can be linked to, as in 07-bootstrapping.ipynb#the-check
    mathjax3_config:
      chtml: {matchFontHeight: false, scale: 1.15}  # so that what fits does not depend on the reader's fonts
      options:
        menuOptions: {settings: {inTabOrder: false}}
      tex:
        packages: {"[-]": [noundefined]}  # an unknown macro is an error, which the browser tests find
    latex_use_xindy: false
    latex_domain_indices: false
    latex_elements:
      papersize: a4paper
      extraclassoptions: openany
      fncychap: ""
      printindex: ""
      pxunit: 0.62bp
      tableofcontents: \sphinxtableofcontents\chapter*{Preface}\markboth{Preface}{Preface}
      fvset: \fvset{fontsize=\footnotesize}
      sphinxsetup: hmargin=2.4cm, verbatimwithframe=false, VerbatimColor={gray}{0.96}, noteBgColor={rgb}{0.97,0.98,1}, noteborder=0.5pt
      fontpkg: |
        \setmainfont{FreeSerif}
        \setsansfont{FreeSans}
        \setmonofont{DejaVu Sans Mono}[Scale=0.88]
      preamble: |
        \tracinglostchars=3  % a character that the font lacks is an error
        \usepackage{newunicodechar}
        \newunicodechar{ℓ}{\ensuremath{\ell}}
        \setcounter{secnumdepth}{0}
        \setcounter{tocdepth}{0}
        \newenvironment{sphinxVerbatimInput}{}{}
        \newcommand\proved{\ifhmode\unskip\else\nopagebreak\noindent\fi\nobreak\hfill\penalty50\hbox{}\nobreak\hfill\quad$\mdlgwhtsquare$\par\medskip}
        \newenvironment{settings}{\par\nopagebreak\small}{\par\smallskip}
        % Prevent titles at the bottom of a page, and boxes that overflow it.
        \renewcommand\bottomtitlespace{0.17\textheight}
        \makeatletter
        \AddToHook{env/sphinxadmonition/before}{\par\if@nobreak\else\Needspace{8\baselineskip}\fi}
        \AddToHook{env/sphinxadmonition/begin}{\postdisplaypenalty=10000 \splitmaxdepth=\maxdepth}
        \AddToHook{env/sphinxadmonition/after}{\@nobreakfalse}
        \AddToHook{env/DUlineblock/before}{\Needspace{9\baselineskip}}
        \makeatother
        % The tables have no numbers, and the references already have a chapter.
        \renewcommand\sphinxtablecontinued[1]{}
        \renewenvironment{sphinxthebibliography}[1]
          {\def\chapter##1##2{}\def\markboth##1##2{}\begin{thebibliography}{#1}}{\end{thebibliography}}
        \newenvironment{sphinxVerbatimOutput}{\sphinxsetup{VerbatimColor={gray}{1}}\centering}{\par}
    nb_merge_streams: true
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
